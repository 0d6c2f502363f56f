"""Code generators. `protocol` defines their interface, and each subpackage implements it for one target."""
