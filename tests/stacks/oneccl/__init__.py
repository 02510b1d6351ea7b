"""Intel's real oneCCL, on CPU tensors, under the xpu backend's own code. Run its tests through run.sh."""
