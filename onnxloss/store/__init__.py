"""What onnxloss keeps on disk: exported folders and its cache."""
