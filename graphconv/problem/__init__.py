"""What a convolution is: shapes, types and geometry."""
