"""Hardware profiles and model shapes, and the step times and capacities that follow from them."""
