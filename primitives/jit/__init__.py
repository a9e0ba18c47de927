"""From a kernel key to machine code: source snapshot, digest, compiler subprocess and loading."""
