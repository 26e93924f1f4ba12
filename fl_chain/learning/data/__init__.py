"""Users' files as datasets: tables, arrays and images, under one declared schema."""
