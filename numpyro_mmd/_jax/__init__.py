"""What the package needs of JAX and NumPyro beyond their stable, public interfaces."""
