"""Pure functions from IR to IR, and on to fused groups over planned memory. `pipeline` lists them."""
