"""What a build leaves behind: manifest, plan, parameters and files."""
