"""A crash log in, a verdict out: inputs -> passages -> sightings -> evidence -> verdict."""
