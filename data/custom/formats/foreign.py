"""Formats that are not read: what each is called, and what to export in its place."""

import re

from leanseg.data.custom.files.tree import File
from leanseg.data.io.text import read_ends

_SLICES = "Save each slice as a PNG or TIFF, and list a patient's slices as one group in data.pairs"
_BY_NAME = {
    r"\.mat$": "MATLAB files are not read. Save each mask as a PNG, with imwrite, or as .npy",
    r"\.npz$": "NumPy archives are not read. Save each mask as .npy or as a PNG",
    r"^task-\d+-annotation-": "Label Studio's brush pictures name no image. Export as JSON",
    r"\.nii(\.gz)?$": f"NIfTI volumes are not read. {_SLICES}",
    r"\.(dcm|dicom)$": f"DICOM files are not read. {_SLICES}",
    r"\.(mp4|avi|mov|mkv|webm|mpe?g|m4v|wmv)$": "Video is not read. Export its frames as images",
}
_BY_CONTENT = {
    rb"shape_attributes|_via_img_metadata|\"vid_list\"": (
        "VIA's own files are not read. Export the project as COCO"
    ),
    rb"<annotations>": "CVAT's XML is not read. Export as COCO 1.0 or Segmentation mask 1.1",
    rb"\"(classTitle|geometryType)\"": "Supervisely's JSON is not read. Export as masks or COCO",
    rb"<bndbox>": "PASCAL VOC's XML holds only boxes. Export segmentation masks",
}


def advice(file: File) -> str | None:
    name = file.path.name.lower()
    if file.suffix in (".json", ".xml", ".csv"):
        head = read_ends(file.path, 2**14)
        return next((text for mark, text in _BY_CONTENT.items() if re.search(mark, head)), None)
    return next((text for ending, text in _BY_NAME.items() if re.search(ending, name)), None)
