"""How every kernel that sums ends: a bias, an addend, a ReLU and any chain of operations."""

from graphconv.kernels.epilogue.chain import MAX_OPERANDS, Chain, Frame
from graphconv.kernels.epilogue.epilogue import NO_EPILOGUE, Epilogue

__all__ = ["MAX_OPERANDS", "NO_EPILOGUE", "Chain", "Epilogue", "Frame"]
