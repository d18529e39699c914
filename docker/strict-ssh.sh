#!/bin/sh
# The images' `ssh`. horovodrun turns off the check of host keys, and an option's first value counts.
exec /usr/bin/ssh -o StrictHostKeyChecking=yes "$@"
