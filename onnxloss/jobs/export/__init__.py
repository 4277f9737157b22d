"""The jobs that write a folder or a graph."""
