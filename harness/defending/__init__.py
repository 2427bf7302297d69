"""What defenses are made of, how they are fitted, and how an attack sees through them."""
