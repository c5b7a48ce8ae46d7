"""Ways of packing weights that several producers share. Each checks the shapes, and gives a source."""
