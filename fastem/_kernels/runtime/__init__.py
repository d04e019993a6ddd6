"""What compiled code needs: the compiler's options, the vector type, and threads."""
