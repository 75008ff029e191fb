"""Write the files that cancer.yaml, rolled-digits.yaml and image-kernel.yaml read.

    python write_data.py [FOLDER]

The folder is nstar's data folder unless one is given. Both data sets ship with scikit-learn, and
come from the UCI Machine Learning Repository:

- Breast Cancer Wisconsin (Diagnostic), by W. H. Wolberg, W. N. Street and O. L. Mangasarian.
- Optical Recognition of Handwritten Digits, by E. Alpaydin and C. Kaynak.
"""

import sys
from pathlib import Path

import numpy as np
from sklearn.datasets import load_breast_cancer, load_digits

from nstar.settings import load_settings


def write_cancer(path: Path) -> None:
    """569 tumours, with 30 measurements each."""
    table = load_breast_cancer(as_frame=True).frame.rename(columns={"target": "benign"})
    table.to_csv(path, index=False)


def write_digits(path: Path) -> None:
    """1,797 images of 8 by 8 pixels, and the digit in each."""
    digits = load_digits()
    np.savez_compressed(path, x=digits.images / 16, y=digits.target)


def write_rolled_digits(path: Path) -> None:
    """The same images, each rolled down by 0 to 7 rows; y is 1 for an odd digit."""
    digits = load_digits()
    shifts = np.random.default_rng(0).integers(8, size=len(digits.images))
    x = [np.roll(image, rows, axis=0) for image, rows in zip(digits.images, shifts, strict=True)]
    np.savez_compressed(path, x=np.array(x, dtype=np.uint8), y=digits.target % 2)


if __name__ == "__main__":
    folder = Path(sys.argv[1]) if len(sys.argv) > 1 else load_settings().data_folder
    folder.mkdir(parents=True, exist_ok=True)
    write_cancer(folder / "cancer.csv")
    write_digits(folder / "digits.npz")
    write_rolled_digits(folder / "rolled-digits.npz")
    print(f"Wrote cancer.csv, digits.npz and rolled-digits.npz to {folder}")
