"""From an HLO module to the steps that a core takes."""
