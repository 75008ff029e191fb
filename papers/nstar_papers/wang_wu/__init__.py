"""Wang and Wu (2023): what locality and weight sharing are worth in samples."""
