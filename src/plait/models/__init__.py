"""One shared decoder, the loader, and a small file for each family."""
