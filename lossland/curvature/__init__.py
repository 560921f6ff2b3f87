"""Hessian products, eigensolvers, spectra and maps."""
