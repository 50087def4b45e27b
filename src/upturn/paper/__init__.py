"""The UPTURN paper: its cuts, encoder, heads, training and controls, and the strategy `correct`."""
