#!/bin/sh
# Makes the clips in bundles/clips with FFmpeg's test pattern, and the checksums of their frames with its software decoders.
set -eu
cd "$(dirname "$0")/../bundles/clips"
clip() {
  name=$1
  shift
  ffmpeg -loglevel error -y -f lavfi -i testsrc2=size=1920x1080:rate=30 -frames:v 30 -pix_fmt yuv420p "$@" "$name"
  ffmpeg -loglevel error -i "$name" -pix_fmt nv12 -f framecrc - | grep -v '^#' >"$name.framecrc"
}
clip pattern.h264 -c:v libx264 -crf 42
clip pattern.hevc -c:v libx265 -crf 42 -x265-params log-level=error
clip pattern.ivf -c:v libaom-av1 -crf 60 -b:v 0 -cpu-used 8
