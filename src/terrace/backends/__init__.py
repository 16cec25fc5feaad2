"""Back ends: what turns outlined kernels and host code into something that runs."""
