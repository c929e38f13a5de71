"""The CPU kernel for weight gradients, which packs one operand and reads the other in place."""
