"""What Ray leaves in `/proc`, in its files and on its HTTP ports. Never imports Ray."""
