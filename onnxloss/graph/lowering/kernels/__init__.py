"""Put our own operators, from onnxloss/kernels, into a body. No graph that is stored in a folder has one."""
