"""Speed, as ratios between contenders that run side by side."""
