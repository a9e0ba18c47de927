"""The LLVM IR of the built-in function through which a loaded `njit` function is called.

Its `self` is the tuple (miss handler, `numpy.ndarray`, rows...). It writes a few words about the
type of each argument, and looks for a row with those words. A row is the tuple (words, plan,
defaults). A plan has the address of numba's wrapper and then, for each parameter, the index of its
argument, or -1 for its item of `defaults`. Without a row, it calls
`handler(words)(*args, **kwargs)`.
"""

from string import Template

from .payload import DISPATCH_SYMBOL, UNPICKLE_SYMBOL, UNPICKLER_SYMBOL

EXPORTS = (DISPATCH_SYMBOL, UNPICKLE_SYMBOL, UNPICKLER_SYMBOL)
_MAX_WORDS = 512
_HEADER_BYTES = object.__basicsize__
_CONTIGUOUS_AND_WRITEABLE_FLAGS = 0x403

_SOURCE = Template("""
@PyLong_Type = external global i8
@PyTuple_Type = external global i8
@$unpickler = global ptr null

declare i64 @PyLong_AsLongLongAndOverflow(ptr, ptr)
declare i64 @PyObject_Hash(ptr)
declare ptr @PyBytes_FromStringAndSize(ptr, i64)
declare ptr @PyObject_CallOneArg(ptr, ptr)
declare ptr @PyObject_Vectorcall(ptr, ptr, i64, ptr)
declare ptr @PyTuple_New(i64)
declare void @Py_IncRef(ptr)
declare void @Py_DecRef(ptr)
declare i32 @memcmp(ptr, ptr, i64)

define i64 @load_word(ptr %object, i64 %offset) alwaysinline {
  %address = getelementptr i8, ptr %object, i64 %offset
  %word = load i64, ptr %address
  ret i64 %word
}

define ptr @load_item(ptr %tuple, i64 %index) alwaysinline {
  %items = getelementptr i8, ptr %tuple, i64 $tuple_items
  %address = getelementptr ptr, ptr %items, i64 %index
  %item = load ptr, ptr %address
  ret ptr %item
}

; Words beyond the buffer overwrite its last one, and the caller sees that from the count.
define i64 @append_word(ptr %words, i64 %count, i64 %word) alwaysinline {
  %fits = icmp ult i64 %count, $max_words
  %index = select i1 %fits, i64 %count, i64 $max_words
  %address = getelementptr i64, ptr %words, i64 %index
  store i64 %word, ptr %address
  %next = add i64 %count, 1
  ret i64 %next
}

; Appends the words of `item_count` objects, and returns the new count.
define i64 @append_types(ptr %words, i64 %start, ptr %items, i64 %item_count, ptr %ndarray) {
entry:
  %overflow = alloca i32
  %first = call i64 @append_word(ptr %words, i64 %start, i64 %item_count)
  br label %check
check:
  %index = phi i64 [0, %entry], [%next_index, %next]
  %count = phi i64 [%first, %entry], [%next_count, %next]
  %has_item = icmp ult i64 %index, %item_count
  %has_room = icmp ule i64 %count, $max_words
  %continues = and i1 %has_item, %has_room
  br i1 %continues, label %item, label %done
item:
  %address = getelementptr ptr, ptr %items, i64 %index
  %object = load ptr, ptr %address
  %type_word = call i64 @load_word(ptr %object, i64 $object_type)
  %type = inttoptr i64 %type_word to ptr
  %typed = call i64 @append_word(ptr %words, i64 %count, i64 %type_word)
  %is_array = icmp eq ptr %type, %ndarray
  br i1 %is_array, label %array, label %not_array
array:
  %dtype_word = call i64 @load_word(ptr %object, i64 $array_dtype)
  %dtype = inttoptr i64 %dtype_word to ptr
  %kind = call i64 @load_word(ptr %dtype, i64 $dtype_kind)
  %with_kind = call i64 @append_word(ptr %words, i64 %typed, i64 %kind)
  %rank_word = call i64 @load_word(ptr %object, i64 $array_rank)
  %rank = shl i64 %rank_word, 32
  %flags_word = call i64 @load_word(ptr %object, i64 $array_flags)
  %flags = and i64 %flags_word, $flag_mask
  %layout = or i64 %rank, %flags
  %array_count = call i64 @append_word(ptr %words, i64 %with_kind, i64 %layout)
  br label %next
not_array:
  %is_int = icmp eq ptr %type, @PyLong_Type
  br i1 %is_int, label %int, label %not_int
int:
  call i64 @PyLong_AsLongLongAndOverflow(ptr %object, ptr %overflow)
  %sign = load i32, ptr %overflow
  %sign_word = sext i32 %sign to i64
  %int_count = call i64 @append_word(ptr %words, i64 %typed, i64 %sign_word)
  br label %next
not_int:
  %is_tuple = icmp eq ptr %type, @PyTuple_Type
  br i1 %is_tuple, label %tuple, label %next
tuple:
  %size = call i64 @load_word(ptr %object, i64 $object_size)
  %parts = getelementptr i8, ptr %object, i64 $tuple_items
  %tuple_count = call i64 @append_types(ptr %words, i64 %typed, ptr %parts, i64 %size, ptr %ndarray)
  br label %next
next:
  %next_count = phi i64 [%array_count, %array], [%int_count, %int], [%tuple_count, %tuple], [%typed, %not_int]
  %next_index = add i64 %index, 1
  br label %check
done:
  ret i64 %count
}

define i64 @append_keywords(ptr %words, i64 %start, ptr %names, i64 %name_count) alwaysinline {
entry:
  br label %check
check:
  %index = phi i64 [0, %entry], [%next_index, %name]
  %count = phi i64 [%start, %entry], [%next_count, %name]
  %continues = icmp ult i64 %index, %name_count
  br i1 %continues, label %name, label %done
name:
  %text = call ptr @load_item(ptr %names, i64 %index)
  %hash = call i64 @PyObject_Hash(ptr %text)
  %next_count = call i64 @append_word(ptr %words, i64 %count, i64 %hash)
  %next_index = add i64 %index, 1
  br label %check
done:
  ret i64 %count
}

define ptr @call_row(ptr %row, ptr %arguments) alwaysinline {
entry:
  %plan_object = call ptr @load_item(ptr %row, i64 1)
  %plan = getelementptr i8, ptr %plan_object, i64 $bytes_data
  %defaults = call ptr @load_item(ptr %row, i64 2)
  %parameter_count = call i64 @load_word(ptr %defaults, i64 $object_size)
  %tuple = call ptr @PyTuple_New(i64 %parameter_count)
  %items = getelementptr i8, ptr %tuple, i64 $tuple_items
  %failed = icmp eq ptr %tuple, null
  br i1 %failed, label %error, label %check
check:
  %index = phi i64 [0, %entry], [%next_index, %parameter]
  %continues = icmp ult i64 %index, %parameter_count
  br i1 %continues, label %parameter, label %call
parameter:
  %next_index = add i64 %index, 1
  %position_address = getelementptr i64, ptr %plan, i64 %next_index
  %position = load i64, ptr %position_address
  %is_omitted = icmp slt i64 %position, 0
  %default_items = getelementptr i8, ptr %defaults, i64 $tuple_items
  %default_address = getelementptr ptr, ptr %default_items, i64 %index
  %argument_address = getelementptr ptr, ptr %arguments, i64 %position
  %source = select i1 %is_omitted, ptr %default_address, ptr %argument_address
  %value = load ptr, ptr %source
  call void @Py_IncRef(ptr %value)
  %destination = getelementptr ptr, ptr %items, i64 %index
  store ptr %value, ptr %destination
  br label %check
call:
  %wrapper = load ptr, ptr %plan
  %result = call ptr %wrapper(ptr null, ptr %tuple, ptr null)
  call void @Py_DecRef(ptr %tuple)
  ret ptr %result
error:
  ret ptr null
}

define ptr @call_with_bytes(ptr %function, ptr %data, i64 %size) {
  %bytes = call ptr @PyBytes_FromStringAndSize(ptr %data, i64 %size)
  %failed = icmp eq ptr %bytes, null
  br i1 %failed, label %error, label %call
call:
  %result = call ptr @PyObject_CallOneArg(ptr %function, ptr %bytes)
  call void @Py_DecRef(ptr %bytes)
  ret ptr %result
error:
  ret ptr null
}

define ptr @$dispatch(ptr %self, ptr %arguments, i64 %positional_count, ptr %names) {
entry:
  %words = alloca i64, i64 $buffer_words
  %has_names = icmp ne ptr %names, null
  br i1 %has_names, label %count_names, label %describe
count_names:
  %names_size = call i64 @load_word(ptr %names, i64 $object_size)
  br label %describe
describe:
  %name_count = phi i64 [0, %entry], [%names_size, %count_names]
  %argument_count = add i64 %positional_count, %name_count
  %ndarray = call ptr @load_item(ptr %self, i64 1)
  %typed = call i64 @append_types(ptr %words, i64 0, ptr %arguments, i64 %argument_count, ptr %ndarray)
  %count = call i64 @append_keywords(ptr %words, i64 %typed, ptr %names, i64 %name_count)
  %fits = icmp ule i64 %count, $max_words
  %full_size = mul i64 %count, 8
  %size = select i1 %fits, i64 %full_size, i64 0
  %end = call i64 @load_word(ptr %self, i64 $object_size)
  br label %check
check:
  %index = phi i64 [2, %describe], [%next_index, %compare_size], [%next_index, %compare_words]
  %continues = icmp ult i64 %index, %end
  br i1 %continues, label %compare_size, label %miss
compare_size:
  %next_index = add i64 %index, 1
  %row = call ptr @load_item(ptr %self, i64 %index)
  %expected = call ptr @load_item(ptr %row, i64 0)
  %expected_size = call i64 @load_word(ptr %expected, i64 $object_size)
  %has_size = icmp eq i64 %expected_size, %size
  br i1 %has_size, label %compare_words, label %check
compare_words:
  %expected_words = getelementptr i8, ptr %expected, i64 $bytes_data
  %order = call i32 @memcmp(ptr %expected_words, ptr %words, i64 %size)
  %matches = icmp eq i32 %order, 0
  br i1 %matches, label %hit, label %check
hit:
  %result = call ptr @call_row(ptr %row, ptr %arguments)
  ret ptr %result
miss:
  %handler = call ptr @load_item(ptr %self, i64 0)
  %function = call ptr @call_with_bytes(ptr %handler, ptr %words, i64 %size)
  %failed = icmp eq ptr %function, null
  br i1 %failed, label %error, label %call_function
call_function:
  %miss_result = call ptr @PyObject_Vectorcall(ptr %function, ptr %arguments, i64 %positional_count, ptr %names)
  call void @Py_DecRef(ptr %function)
  ret ptr %miss_result
error:
  ret ptr null
}

; Replaces numba's function of this name, which imports numba to return an array or to raise.
define ptr @$unpickle(ptr %data, i32 %size, ptr %hash) {
  %function = load ptr, ptr @$unpickler
  %wide_size = sext i32 %size to i64
  %result = call ptr @call_with_bytes(ptr %function, ptr %data, i64 %wide_size)
  ret ptr %result
}
""")  # noqa: E501


def format_module() -> str:
    """Return the IR for the object layouts of this Python, and of NumPy 2."""
    return _SOURCE.substitute(
        dispatch=DISPATCH_SYMBOL,
        unpickle=UNPICKLE_SYMBOL,
        unpickler=UNPICKLER_SYMBOL,
        max_words=_MAX_WORDS,
        buffer_words=_MAX_WORDS + 1,
        flag_mask=_CONTIGUOUS_AND_WRITEABLE_FLAGS,
        object_type=_HEADER_BYTES - 8,
        object_size=_HEADER_BYTES,
        tuple_items=tuple.__basicsize__,
        bytes_data=bytes.__basicsize__ - 1,
        array_rank=_HEADER_BYTES + 8,
        array_dtype=_HEADER_BYTES + 40,
        array_flags=_HEADER_BYTES + 48,
        dtype_kind=_HEADER_BYTES + 8,  # the kind, character code, byte order and type number
    )
