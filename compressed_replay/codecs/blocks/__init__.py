"""An exact codec for rendered scenes: predicted blocks with bit-packed residuals."""
