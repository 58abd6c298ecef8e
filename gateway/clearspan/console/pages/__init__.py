"""One module for each of the console's pages."""
