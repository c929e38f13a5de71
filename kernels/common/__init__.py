"""What all kernels share: types, views, structs and expressions."""
