"""What runs measured: metrics, reports, the regression gate and uploads."""
