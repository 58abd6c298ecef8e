"""The console's charts, as SVG that fills whatever width it is given."""
