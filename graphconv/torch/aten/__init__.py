"""What each ATen operator is in a graph's operations. Each module fills some rows of one table."""

from graphconv.torch.aten import cells, images, norms, products, reductions, shapes
from graphconv.torch.aten.table import RULES, rule_for

__all__ = ["RULES", "cells", "images", "norms", "products", "reductions", "rule_for", "shapes"]
