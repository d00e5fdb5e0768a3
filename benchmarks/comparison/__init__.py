"""How well `compare` names the first difference between two runs."""
