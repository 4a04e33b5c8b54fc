"""Every factorisation and solve. Each routine takes one problem, and `vmap` batches it."""
