// Fills describe.py's table through DLPack's exchange API, whose structures are a stable standard. Runs with the GIL.

using i64 = long long;
using u64 = unsigned long long;

struct DLTensor {
  char* data;
  int device_type, device_id, rank;
  unsigned char type_code, bits;
  unsigned short lanes;
  const i64 *shape, *strides;
  u64 byte_offset;
};

struct ExchangeApi {
  unsigned major_version, minor_version;
  void *older_api, *allocate, *export_owned, *import_owned;
  int (*borrow)(void* python_tensor, DLTensor* view);
};

extern "C" {
void* PyList_GetItem(void* list, long index);
void* PyCapsule_GetPointer(void* capsule, const char* name);
void PyErr_Clear();
}

static u64 mix(u64 hash, u64 number) {
  hash = (hash ^ (number + 1)) * 0x9e3779b97f4a7c15;
  return hash ^ (hash >> 29);
}

// The tensor is dense if each axis steps over exactly the axes that lie inside it.
static i64 order_of(const DLTensor& t) {
  u64 hash = 0;
  for (int axis = 0; axis < t.rank; axis++) {
    if (t.shape[axis] == 1) continue;
    i64 inside = 1;
    for (int other = 0; other < t.rank; other++)
      if (t.strides[other] < t.strides[axis] || (t.strides[other] == t.strides[axis] && other > axis))
        inside *= t.shape[other];
    if (t.strides[axis] != inside) return -1;
    hash = mix(hash, inside);
  }
  return hash >> 1;
}

// False if the API is of another version, or a tensor has no DLPack form.
extern "C" bool describe(void* capsule, void* tensors, i64 count, i64* table) {
  auto* api = (const ExchangeApi*)PyCapsule_GetPointer(capsule, "dlpack_exchange_api");
  if (!api || api->major_version != 1 || !api->borrow) return PyErr_Clear(), false;
  for (i64 index = 0; index < count; index++) {
    DLTensor t;
    if (api->borrow(PyList_GetItem(tensors, index), &t)) return PyErr_Clear(), false;
    u64 size = 1, shape = 0;
    for (int axis = 0; axis < t.rank; axis++) size *= t.shape[axis], shape = mix(shape, t.shape[axis]);
    const i64 dtype = t.type_code << 3 | (__builtin_ctz(t.bits) & 7), device = t.device_type << 8 | (t.device_id & 255);
    const i64 facts[] = {(i64)(t.data + t.byte_offset), (i64)size, (i64)shape, size ? order_of(t) : 0, dtype, device};
    for (int line = 0; line < 6; line++) table[line * count + index] = facts[line];
  }
  return true;
}
