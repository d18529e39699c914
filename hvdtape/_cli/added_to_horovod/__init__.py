"""Files that `install-horovod` puts into Horovod's build. They import nothing of hvdtape."""
