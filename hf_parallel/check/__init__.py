"""`hf-parallel check`: trying this package on the machine at hand. `suite` lists the cases, in their order."""
