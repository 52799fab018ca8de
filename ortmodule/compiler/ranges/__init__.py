"""From one range to a faster one. A range is never differentiated, so these passes need no gradients."""
