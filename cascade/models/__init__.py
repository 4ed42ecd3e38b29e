"""What a model is made of, whatever it runs on."""
