"""What a tensor is while a partition is lowered: symbolic sizes, strided views and element-wise formulas."""
