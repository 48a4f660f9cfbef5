"""The private Ray that `slotwise serve` starts."""
