"""What the emitters of LLVM IR and of PTX have in common. Nothing here imports LLVM."""
