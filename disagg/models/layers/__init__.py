"""Each layer returns this rank's partial sum. The decoder adds those up across the stage."""
