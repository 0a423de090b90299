"""The numbers that we use from the SPIR-V and GLSL.std.450 specifications, under their own names."""

from enum import IntEnum


class Op(IntEnum):
    Name = 5
    Extension = 10
    ExtInstImport = 11
    ExtInst = 12
    MemoryModel = 14
    EntryPoint = 15
    ExecutionMode = 16
    Capability = 17
    TypeVoid = 19
    TypeBool = 20
    TypeInt = 21
    TypeFloat = 22
    TypeVector = 23
    TypeImage = 25
    TypeArray = 28
    TypeRuntimeArray = 29
    TypeStruct = 30
    TypePointer = 32
    TypeFunction = 33
    ConstantTrue = 41
    ConstantFalse = 42
    Constant = 43
    ConstantComposite = 44
    ConstantNull = 46
    Function = 54
    FunctionEnd = 56
    Variable = 59
    Load = 61
    Store = 62
    AccessChain = 65
    Decorate = 71
    MemberDecorate = 72
    VectorExtractDynamic = 77
    CompositeConstruct = 80
    CompositeExtract = 81
    CompositeInsert = 82
    ImageFetch = 95
    ImageWrite = 99
    ConvertFToU = 109
    ConvertFToS = 110
    ConvertSToF = 111
    ConvertUToF = 112
    FConvert = 115
    Bitcast = 124
    FNegate = 127
    IAdd = 128
    FAdd = 129
    ISub = 130
    FSub = 131
    IMul = 132
    FMul = 133
    UDiv = 134
    FDiv = 136
    UMod = 137
    LogicalOr = 166
    LogicalAnd = 167
    Select = 169
    IEqual = 170
    ULessThan = 176
    SLessThan = 177
    ULessThanEqual = 178
    SLessThanEqual = 179
    FOrdEqual = 180
    FOrdLessThan = 184
    FOrdLessThanEqual = 188
    ShiftRightLogical = 194
    ShiftLeftLogical = 196
    BitwiseOr = 197
    BitwiseXor = 198
    BitwiseAnd = 199
    ControlBarrier = 224
    LoopMerge = 246
    SelectionMerge = 247
    Label = 248
    Branch = 249
    BranchConditional = 250
    Return = 253
    TypeCooperativeMatrixKHR = 4456
    CooperativeMatrixLoadKHR = 4457
    CooperativeMatrixStoreKHR = 4458
    CooperativeMatrixMulAddKHR = 4459
    CooperativeMatrixLengthKHR = 4460


class Glsl(IntEnum):
    RoundEven = 2
    FAbs = 4
    Floor = 8
    Exp2 = 29
    Log2 = 30
    Sqrt = 31
    InverseSqrt = 32
    FMin = 37
    UMin = 38
    SMin = 39
    FMax = 40
    UMax = 41
    SMax = 42
    Fma = 50
    PackHalf2x16 = 58
    UnpackHalf2x16 = 62


class Capability(IntEnum):
    Shader = 1
    Float16 = 9
    StorageImageWriteWithoutFormat = 56
    GroupNonUniform = 61
    SignedZeroInfNanPreserve = 4466
    RoundingModeRTE = 4467
    VulkanMemoryModel = 5345
    CooperativeMatrixKHR = 6022


class StorageClass(IntEnum):
    UniformConstant = 0
    Input = 1
    Uniform = 2
    Workgroup = 4
    Function = 7
    StorageBuffer = 12


class Decoration(IntEnum):
    Block = 2
    ArrayStride = 6
    BuiltIn = 11
    Restrict = 19
    Coherent = 23
    NonWritable = 24
    NonReadable = 25
    Binding = 33
    DescriptorSet = 34
    Offset = 35
    NoContraction = 42


class BuiltIn(IntEnum):
    WorkgroupId = 26
    LocalInvocationIndex = 29
    SubgroupId = 40
    SubgroupLocalInvocationId = 41


class ExecutionMode(IntEnum):
    LocalSize = 17
    SignedZeroInfNanPreserve = 4461
    RoundingModeRTE = 4462


class Scope(IntEnum):
    Workgroup = 2
    Subgroup = 3


class Semantics(IntEnum):
    AcquireRelease = 0x8
    UniformMemory = 0x40
    WorkgroupMemory = 0x100
    MakeAvailable = 0x2000
    MakeVisible = 0x4000


class LoopControl(IntEnum):
    Unroll = 1
    DontUnroll = 2


MAGIC = 0x07230203
GL_COMPUTE = 5
LOGICAL_ADDRESSING = 0
GLSL450_MEMORY_MODEL = 1
VULKAN_MEMORY_MODEL = 3
VOLATILE = 0x1
NON_PRIVATE_POINTER = 0x20
TWO_DIMENSIONS = 1
SAMPLED_IMAGE = 1
STORAGE_IMAGE = 2
ROW_MAJOR = 0
COLUMN_MAJOR = 1
