"""float32 operands of any layout on Hopper's tensor cores, in full precision or as TF32."""
