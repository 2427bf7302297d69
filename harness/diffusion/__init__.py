"""The prior interface, the built-in priors, and the steps that samplers are made of."""
