"""Turn a core into the body and the head that the runner runs on one provider."""
