"""What projectors are written with: their builder, the processor's settings, and the parts that towers share."""
