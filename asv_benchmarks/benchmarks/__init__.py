"""Run by `make bench`. asv imports these modules and then forks, so importing one must never start CUDA."""
