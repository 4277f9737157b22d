"""Turn a loaded model into a core, with marked nodes."""
