// Reads the EXIF orientation of a JPEG file.
const START_OF_IMAGE = 0xffd8;
const START_OF_SCAN = 0xffda;
const APP1 = 0xffe1;
const EXIF_SIGNATURE = 0x45786966; // "Exif"
const LITTLE_ENDIAN_SIGNATURE = 0x4949; // "II"
const ORIENTATION_TAG = 0x0112;
const ENTRY_BYTES = 12;
const MAX_HEADER_BYTES = 2 ** 18;
const UPRIGHT = 1;

// Returns the orientation, from 1 to 8, or null if `file` is not a JPEG file.
export async function readJpegOrientation(file) {
  const view = new DataView(await file.slice(0, MAX_HEADER_BYTES).arrayBuffer());
  if (view.getUint16(0) !== START_OF_IMAGE) return null;
  try {
    for (let offset = 2; view.getUint16(offset) !== START_OF_SCAN; offset += 2 + view.getUint16(offset + 2)) {
      if (view.getUint16(offset) === APP1 && view.getUint32(offset + 4) === EXIF_SIGNATURE) {
        return findOrientation(new DataView(view.buffer, offset + 10));
      }
    }
  } catch (error) {
    if (!(error instanceof RangeError)) throw error; // A malformed offset leads out of `view`.
  }
  return UPRIGHT;
}

function findOrientation(tiff) {
  const isLittleEndian = tiff.getUint16(0) === LITTLE_ENDIAN_SIGNATURE;
  const directoryOffset = tiff.getUint32(4, isLittleEndian);
  for (let index = 0; index < tiff.getUint16(directoryOffset, isLittleEndian); index++) {
    const entryOffset = directoryOffset + 2 + ENTRY_BYTES * index;
    if (tiff.getUint16(entryOffset, isLittleEndian) === ORIENTATION_TAG) return tiff.getUint16(entryOffset + 8, isLittleEndian);
  }
  return UPRIGHT;
}
