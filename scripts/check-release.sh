#!/usr/bin/env bash
# Follows the README's two ways to install, as they are written, in a new environment beside a
# clone of HEAD. Then a wheel, a source package and a git URL each install and train.
# shellcheck source=scripts/common.sh
source "$(dirname "$0")/common.sh"

folder=$work/release
rm -rf "$folder"
git clone --quiet "$root" "$folder/hvdtape"
cd "$folder"
use_environment "$folder/.venv" build

# follow N: runs the README's N-th block of commands, which must train on two ranks.
follow() {
    awk -v wanted="$1" '/^```/ { inside = $0 == "```sh" && ++n == wanted; next } inside' \
        hvdtape/README.md | tee commands.sh
    bash -e commands.sh >output.log 2>&1 || { cat output.log && exit 1; }
    grep "2 ranks agree" output.log
}

CC=false CXX=false follow 1
[[ ! -e $VIRTUAL_ENV/bin/horovodrun ]]
HVDTAPE_BACKEND=horovod follow 2

python -m build --outdir dist hvdtape >build.log
# Older versions of pip refuse a git URL without a host.
packages=("file://$(echo "$folder"/dist/*.whl)" "file://$(echo "$folder"/dist/*.tar.gz)" "git+file://localhost$root")
for package in "${packages[@]}"; do
    pip uninstall --quiet --yes hvdtape
    pip install --quiet "hvdtape[openmpi,examples] @ $package"
    hvdtape install-horovod | grep "Using the cached wheel"
    horovodrun -np 2 python hvdtape/examples/custom_loop.py | grep "2 ranks agree"
    echo "$package works."
done
rm -rf "$folder"
